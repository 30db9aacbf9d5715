"""What a folder of grouped products runs. It imports only torch and the standard library."""
