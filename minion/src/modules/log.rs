//! `log.*`: writes to the minion's log, usually from a template.

use brine_runtime::python;
use brine_wire::value::Value;

use crate::exec::functions;

functions! {
    /// Logs a message at the level error.
    async "log.critical"(_, message: Value) {
        tracing::error!("{}", python::text(&message));
        Ok(true)
    }

    /// Logs a message at the level debug.
    async "log.debug"(_, message: Value) {
        tracing::debug!("{}", python::text(&message));
        Ok(true)
    }

    /// Logs a message at the level error.
    async "log.error"(_, message: Value) {
        tracing::error!("{}", python::text(&message));
        Ok(true)
    }

    /// Logs a message at the level error.
    async "log.exception"(_, message: Value) {
        tracing::error!("{}", python::text(&message));
        Ok(true)
    }

    /// Logs a message at the level info.
    async "log.info"(_, message: Value) {
        tracing::info!("{}", python::text(&message));
        Ok(true)
    }

    /// Logs a message at the level warn.
    async "log.warning"(_, message: Value) {
        tracing::warn!("{}", python::text(&message));
        Ok(true)
    }
}
