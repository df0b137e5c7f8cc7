"""What a typed command is, and shell scripts, whose training commands are taken over one by one."""
