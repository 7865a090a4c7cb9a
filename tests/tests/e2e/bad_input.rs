//! Bad input loses nothing.
