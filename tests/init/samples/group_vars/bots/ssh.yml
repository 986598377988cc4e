ansible_private_key_file: /keys/bots
