//! `locale.*`

use anyhow::ensure;
use brine_system::locale::{self, Definition, Locale};

use crate::exec::functions;

functions! {
    /// Lists the locales that the host has.
    "locale.list_avail"(ctx) {
        locale::available(ctx)
    }

    /// Returns whether the host has a locale.
    "locale.avail"(ctx, locale: Definition) {
        locale.is_available(ctx)
    }

    /// Returns the host's default locale, or empty text.
    "locale.get_locale"(ctx) {
        locale::default_locale(ctx)
    }

    /// Sets the host's default locale.
    "locale.set_locale"(ctx, locale: Locale) {
        locale::set_default_locale(ctx, &locale).map(|()| true)
    }

    /// Generates a locale.
    "locale.gen_locale"(ctx, locale: Definition, #[serde(default)] verbose: bool) {
        ensure!(!verbose, "the argument `verbose` is not supported");
        locale.generate(ctx).map(|()| true)
    }
}
