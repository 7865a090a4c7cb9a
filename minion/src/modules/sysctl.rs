//! `sysctl.*`

use brine_runtime::function::Return;
use brine_system::filesystem::AbsolutePath;
use brine_system::line_file::Line;
use brine_system::sysctl::{self, Parameter};
use brine_wire::value::json;

use crate::exec::functions;

functions! {
    /// Returns the value of a kernel parameter.
    "sysctl.get"(_, name: Parameter) -> Return {
        // As in Salt, a template gets the message, and goes on.
        Ok(name.get().map_or_else(|error| Return::failure(error.to_string()), Return::ok))
    }

    /// Returns all kernel parameters, or those that a file sets.
    "sysctl.show"(ctx, config_file: Option<AbsolutePath>) {
        sysctl::show(ctx, config_file.as_deref())
    }

    /// Sets a kernel parameter until the next boot.
    "sysctl.assign"(_, name: Parameter, value: Line) {
        name.assign(&value).map(|()| json!({(&*name): &*value}))
    }

    /// Sets a kernel parameter now and at boot, and returns `Updated` or `Already set`.
    "sysctl.persist"(ctx, name: Parameter, value: Line, config: Option<AbsolutePath>) {
        let is_changed = name.persist(ctx, &value, config.as_deref(), false)?;
        Ok(if is_changed { "Updated" } else { "Already set" })
    }

    /// Returns the file that `sysctl.persist` writes by default.
    "sysctl.default_config"(ctx) {
        Ok(sysctl::default_config(ctx))
    }
}
