"""I-CGM (Jiang, Rodomanov and Stich 2026)."""
