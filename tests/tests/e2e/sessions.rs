//! Keys, sign-on and reconnection.
