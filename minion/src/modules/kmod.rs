//! `kmod.*`

use brine_system::kmod::{self, Module};

use crate::exec::functions;

functions! {
    /// Lists the modules that the running kernel has built in, or can load.
    "kmod.available"(_) {
        kmod::available()
    }

    /// Returns whether the running kernel has a module built in, or can load it.
    "kmod.check_available"(_, #[serde(rename = "mod")] module: Module) {
        Ok(module.is_in(&kmod::available()?))
    }

    /// Returns the loaded modules, with their sizes and users.
    "kmod.lsmod"(ctx) {
        kmod::lsmod(ctx)
    }

    /// Lists the loaded modules, or with only_persist=True those that `persist` has added.
    "kmod.mod_list"(ctx, #[serde(default)] only_persist: bool) {
        if only_persist { kmod::persistent(ctx) } else { kmod::loaded(ctx) }
    }

    /// Returns whether a module is loaded.
    "kmod.is_loaded"(ctx, #[serde(rename = "mod")] module: Module) {
        Ok(module.is_in(&kmod::loaded(ctx)?))
    }

    /// Loads a module, with persist=True also at boot, and lists the modules that this changed.
    "kmod.load"(ctx, #[serde(rename = "mod")] module: Module, #[serde(default)] persist: bool) {
        module.load(ctx, persist, false)
    }

    /// Unloads a module, with persist=True also at boot, and lists the modules that this changed.
    "kmod.remove"(
        ctx,
        #[serde(rename = "mod")] module: Module,
        #[serde(default)] persist: bool,
        comment: Option<bool>,
    ) {
        module.remove(ctx, persist, comment.unwrap_or(true), false)
    }
}
