"""`summary`: what the incidents of a period add up to, and which settings they call for."""
