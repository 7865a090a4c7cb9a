//! HTTP and TLS for the master and its clients, with bounds.
