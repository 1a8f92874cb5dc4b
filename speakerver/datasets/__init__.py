"""Read data sets from directories and list files: recordings, their speakers and their transcripts."""
