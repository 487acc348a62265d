"""Other libraries' attacks, held to our threat model."""
