"""Tables and the leaderboard, from stored records alone."""
