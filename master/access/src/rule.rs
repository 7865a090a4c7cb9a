//! One rule, and the calls that it admits.

use std::sync::Arc;

use brine_wire::Call;
use brine_wire::value::Value;

use crate::arguments::ArgumentLimits;
use crate::patterns::FunctionPattern;

/// One member of a user's list.
#[derive(Debug, Clone)]
pub struct Rule {
    /// As it was written.
    pub text: Value,
    /// Where it was written.
    pub source: String,
    pub(crate) subject: Subject,
    pub(crate) functions: Vec<FunctionRule>,
    /// An estimate of the memory that its patterns take.
    pub(crate) compiled_bytes: usize,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Subject {
    AllHosts,
    /// A compound target.
    Hosts(Arc<str>),
    /// `@runner` or `@wheel`.
    Every(Kind),
    /// Such as `@jobs`, which is both the runners and the wheel functions of that name.
    Module(String),
}

/// The kinds of function that run on the master.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Runner,
    Wheel,
}

#[derive(Debug, Clone)]
pub(crate) struct FunctionRule {
    pub(crate) name: FunctionPattern,
    /// Alternatives. `None` admits any arguments.
    pub(crate) limits: Option<Vec<ArgumentLimits>>,
}

impl FunctionRule {
    fn admits(&self, name: &str, call: &Call) -> bool {
        self.name.matches(name)
            && self.limits.as_ref().is_none_or(|limits| limits.iter().any(|it| it.admit(call)))
    }

    /// Whether the pattern picks out no module, and so matches one that does not exist.
    fn is_wildcard(&self, function: &str) -> bool {
        self.name.matches(&format!("zqxj.{function}"))
    }
}

impl Rule {
    /// The compound target to which the rule is limited, if any.
    pub fn target(&self) -> Option<&str> {
        match &self.subject {
            Subject::Hosts(target) => Some(&**target),
            _ => None,
        }
    }

    pub(crate) fn is_for_jobs(&self) -> bool {
        matches!(self.subject, Subject::AllHosts | Subject::Hosts(_)) && !self.functions.is_empty()
    }

    /// Whether a job may make this call, which is not a compound one, on the rule's target.
    pub(crate) fn admits_job(&self, call: &Call) -> bool {
        self.is_for_jobs() && self.functions.iter().any(|it| it.admits(&call.function, call))
    }

    /// With `must_name`, a rule for every module does not count.
    pub(crate) fn admits_on_master(&self, kind: Kind, call: &Call, must_name: bool) -> bool {
        let (module, function) = call.function.split_once('.').unwrap_or((&call.function, ""));
        let mut functions = self.functions.iter();
        match &self.subject {
            Subject::Module(name) if name == module => {
                functions.any(|it| it.admits(function, call))
            }
            Subject::Every(every) if *every == kind => functions.any(|it| {
                it.admits(&call.function, call) && !(must_name && it.is_wildcard(function))
            }),
            _ => false,
        }
    }

    pub(crate) fn admits_everything_of(&self, subject: &Subject) -> bool {
        let is_unlimited = |it: &FunctionRule| {
            matches!(it.name, FunctionPattern::Everything) && it.limits.is_none()
        };
        self.subject == *subject && self.functions.iter().any(is_unlimited)
    }
}
