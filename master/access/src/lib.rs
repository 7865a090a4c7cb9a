//! Principals, and the rules that say what each may do.
