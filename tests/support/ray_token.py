"""The token of the Ray clusters that tests start. They share it, since a process reads it only once."""

import secrets

TOKEN = secrets.token_hex(32)
