"""What a product's module runs. The rules of gemmsmith.runtime hold here too, and a folder gets both side by side."""
