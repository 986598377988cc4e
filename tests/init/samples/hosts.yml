# The fleet of hosts.ini.
all:
  vars:
    ansible_user: ops
  hosts:
    localhost:
      ansible_connection: local
  children:
    london:
      vars:
        ansible_user: london
        ansible_become: true
        ansible_ssh_common_args: -o ProxyCommand="ssh -W %h:%p -q ops@bastion.example.com"
      children:
        bots:
          vars: {ansible_user: trader}
          hosts:
            bot[01:03].example.com:
            edge: {ansible_host: 10.0.0.9, ansible_port: 2200, ansible_user: deploy}
brokers:
  hosts:
    broker: {ansible_port: 2022, ansible_private_key_file: ~/.ssh/broker}
    "2001:db8::1": {ansible_port: 2201}
    edge:
