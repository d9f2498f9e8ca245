"""What only older stored runs need."""
