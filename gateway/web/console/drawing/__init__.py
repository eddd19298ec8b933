"""SVG pictures. Each function is pure, and colours come from the style sheet."""
