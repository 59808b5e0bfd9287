"""The cycle model: times a TIK program's instruction stream, without data. See docs/cycle-model.md."""
