"""Proving who we are to a hop, with keys, a ticket, a password or a person's answers.

- `login.Login` decides what to send to one connection, and explains a rejection.
- `search.KeySearch` finds the keys for it in order. `keyring` reads and decrypts key files, whose text `keytext`
  repairs; `agent` talks to the ssh-agent; and `certificates` joins certificates to their keys.
  `smart_card` finds a PKCS#11 token's keys and its PIN, and `pkcs11_library` talks to the token.
- `kerberos.Ticket` is the user's Kerberos ticket.
- `person.Person` puts questions and notices to whoever is logging in, perhaps through `askpass`.
- `approval.Approval` works out whether a login that is slow, or has failed, was waiting for a person.

No key, passphrase, password or answer is ever written to disk or put in a message.
"""
