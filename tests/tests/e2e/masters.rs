//! A minion with several masters.
