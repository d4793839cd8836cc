"""Turn fully connected layers and gate arithmetic into single recurrent nodes."""
