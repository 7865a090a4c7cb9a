//! `alternatives.*`

use brine_system::alternatives::{Group, Location};
use brine_wire::value::Value;

use crate::exec::functions;

functions! {
    /// Describes a group of alternatives, as `update-alternatives --display` does.
    "alternatives.display"(ctx, name: Group) {
        name.display(ctx)
    }

    /// Returns the path of a group's link, or False.
    "alternatives.show_link"(_, name: Group) {
        Ok(name.link().map_or(Value::Bool(false), Value::from))
    }

    /// Returns the choice that a group uses, or False.
    "alternatives.show_current"(_, name: Group) {
        Ok(name.current().map_or(Value::Bool(false), Value::from))
    }

    /// Returns whether a path is one of a group's choices.
    "alternatives.check_exists"(ctx, name: Group, path: String) {
        name.has_choice(ctx, &path)
    }

    /// Returns whether a path is the choice that a group uses.
    "alternatives.check_installed"(_, name: Group, path: String) {
        Ok(name.current() == Some(path))
    }

    /// Adds a choice to a group.
    "alternatives.install"(ctx, name: Group, link: Location, path: Location, priority: i32) {
        name.install(ctx, &link, &path, priority)
    }

    /// Removes a choice from a group.
    "alternatives.remove"(ctx, name: Group, path: Location) {
        name.remove(ctx, &path)
    }

    /// Makes a group use the choice with the highest priority.
    "alternatives.auto"(ctx, name: Group) {
        name.set_automatic(ctx)
    }

    /// Makes a group use this choice.
    "alternatives.set"(ctx, name: Group, path: Location) {
        name.set(ctx, &path)
    }
}
