"""How `patch` finds out what a module computes, and what it runs in that module's place."""
