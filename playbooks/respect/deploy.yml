- name: Deploy the bots, except where they are halted
  hosts: traders
  gather_facts: false

  pre_tasks:
    # It exits 2 during a halt. That fails the host, as a missing gate does.
    - name: Ask the kill switch
      ansible.builtin.command: killswitch-gate trading BTC-USD
      changed_when: false
      check_mode: false
      tags: always

  tasks:
    - name: Restart the bot
      ansible.builtin.command: /srv/bots/restart
      changed_when: true
