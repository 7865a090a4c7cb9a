//! `aliases.*`

use anyhow::Result;
use brine_system::aliases::{Alias, Aliases, Target};

use crate::exec::{BlockingContext, config_option, functions};

functions! {
    /// Returns the mail aliases, each with its target.
    "aliases.list_aliases"(ctx) {
        Ok(open(ctx)?.describe())
    }

    /// Returns the target of a mail alias, or empty text.
    "aliases.get_target"(ctx, alias: String) {
        Ok(open(ctx)?.describe().remove(&alias).unwrap_or_else(|| "".into()))
    }

    /// Returns whether a mail alias has exactly this target.
    "aliases.has_target"(ctx, alias: String, target: Target) {
        Ok(open(ctx)?.has_target(&alias, &target))
    }

    /// Adds or changes a mail alias.
    "aliases.set_target"(ctx, alias: Alias, target: Target) {
        let mut aliases = open(ctx)?;
        aliases.set(&alias, &target);
        save(ctx, &aliases)
    }

    /// Removes a mail alias.
    "aliases.rm_alias"(ctx, alias: String) {
        let mut aliases = open(ctx)?;
        aliases.remove(&alias);
        save(ctx, &aliases)
    }
}

fn open(ctx: &BlockingContext) -> Result<Aliases> {
    Aliases::open(ctx, &config_option::path(ctx, "aliases.file")?)
}

fn save(ctx: &BlockingContext, aliases: &Aliases) -> Result<bool> {
    if let Some(warning) = aliases.save(ctx)? {
        tracing::warn!("{warning}");
    }
    Ok(true)
}
