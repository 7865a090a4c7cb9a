//! Jobs: every target is accounted for, and none runs twice.
