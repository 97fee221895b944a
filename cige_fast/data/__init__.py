"""Reading images, in any accepted form, from wherever they are stored."""
