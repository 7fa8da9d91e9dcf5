"""The operators. Each module holds a public function, its two passes, and the Operator that joins them."""
