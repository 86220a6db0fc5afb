"""Ray's core as raygpu uses it: private hooks, shipping code, the mailbox and the store."""
