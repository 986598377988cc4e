"""`killswitch init`: a first inventory, from an Ansible inventory and from what the servers run."""
