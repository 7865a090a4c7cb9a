//! The two outcomes of checking credentials.

use std::time::Duration;

use brine_runtime::clock::Timestamp;

const MAX_NAME_BYTES: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Identity {
    /// The name as the source spells it, which may differ from what was typed.
    pub user: String,
    pub groups: Vec<String>,
    /// When the credentials expire. What they opened must end by then.
    pub expires: Option<Timestamp>,
}

/// The message is safe to show to a stranger. The reason inside is only for the logs.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Refusal {
    #[error("the credentials were not accepted")]
    Denied(String),
    #[error("too many sign-ins are waiting; try again in {} seconds", retry_after.as_secs())]
    Throttled { retry_after: Duration },
    #[error("the credentials cannot be checked now; the master's log says why")]
    Unavailable(String),
}

impl Refusal {
    pub(crate) const BUSY: Self = Self::Throttled { retry_after: Duration::from_secs(5) };

    pub(crate) fn denied(reason: impl Into<String>) -> Self {
        Self::Denied(reason.into())
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self::Unavailable(format!("{error:#}"))
    }
}

/// Refuses a name that a source might read as another: directories ignore surplus spaces, and C
/// libraries stop at a NUL.
pub(crate) fn check_name(name: &str) -> Result<(), Refusal> {
    let is_odd = |c: char| c.is_control() || c.is_whitespace() && c != ' ';
    if name.len() > MAX_NAME_BYTES {
        return Err(Refusal::Denied(format!("the name has more than {MAX_NAME_BYTES} bytes")));
    }
    if name.split(' ').any(str::is_empty) || name.contains(is_odd) {
        return Err(Refusal::denied("the name is empty, or has stray spaces or control codes"));
    }
    Ok(())
}
