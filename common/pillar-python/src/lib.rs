//! The Python that runs where a pillar is compiled, on a master or a masterless minion. A master's
//! runners use it too, since they have the same execution functions.
//!
//! The `settings` say what may run, and `sources` where it is. A `run` is one compilation or one
//! runner, and its `host` answers what Python asks of Brine.

mod errors;
mod ext_pillar;
mod local;
mod run;
mod settings;
mod sources;

pub use local::LocalPillar;
pub use run::{Api, Environment, PythonRun, Supervisor};
pub use settings::{PillarPythonSettings, python_options};
pub use sources::{CodeSources, PILLAR_KINDS};
