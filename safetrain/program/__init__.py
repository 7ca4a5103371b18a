"""Running an unchanged program, and its children, under the rules."""
