"""Says what works on this machine. Only its child processes load torch, which may be what is broken."""
