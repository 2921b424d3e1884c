"""Who gets which message next, and what is finished. No I/O, clock or thread lives here."""
