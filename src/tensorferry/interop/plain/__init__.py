"""What curl and a browser send and read: JSON without types, files and forms."""
