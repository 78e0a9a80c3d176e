"""What the back ends share in writing C: a kernel's expressions and statements as data, and their printers."""
