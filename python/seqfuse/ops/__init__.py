"""The operators. Each module holds a public function, its pure forward and backward passes, and its Rule."""
