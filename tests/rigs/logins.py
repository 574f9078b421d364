"""Mosquitto with logins."""

import subprocess


def logins(folder, *users):
    """A line for Mosquitto's config. Each user's password is in the file `folder / user`."""
    folder.mkdir(parents=True, exist_ok=True)
    passwords = folder / "passwords"
    passwords.touch(0o600)
    for user in users:
        (folder / user).write_text(f"secret-of-{user}\n")
        subprocess.run(["mosquitto_passwd", "-b", passwords, user, f"secret-of-{user}"], check=True)
    return f"password_file {passwords}\n"
