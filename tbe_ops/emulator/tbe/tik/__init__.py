"""The stand-in for `tbe.tik`: it traces a kernel into a `program.TikProgram`. `api.py` lists what it offers."""
