ansible_user: second
