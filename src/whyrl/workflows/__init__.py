"""One linear function per command: episodes, a simulator and a typed config in, a result out."""
