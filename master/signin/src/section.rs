//! Declares settings whose names have dots, as Salt's for signing in do.

/// Like `brine_runtime::settings!`, with a prefix before each name.
macro_rules! section {
    (
        $prefix:literal, struct $section:ident {
            $($(#[doc = $help:literal])* $name:ident: $type:ty = $default:expr),* $(,)?
        }
    ) => {
        struct $section {
            $($name: $type,)*
        }

        /// The names of the settings.
        pub(crate) const SETTINGS: &[&str] = &[$(concat!($prefix, stringify!($name)),)*];

        impl brine_runtime::config::Section for $section {
            const DECLARED: &'static [brine_runtime::config::Declared] = &[$(
                brine_runtime::config::Declared {
                    name: concat!($prefix, stringify!($name)),
                    help: concat!($($help),*),
                    default: || <$type as brine_runtime::config::Shown>::shown(&$default),
                },
            )*];

            fn read(settings: &brine_runtime::config::Settings) -> anyhow::Result<Self> {
                let mut section = Self { $($name: $default,)* };
                $(settings.read_into(concat!($prefix, stringify!($name)), &mut section.$name)?;)*
                Ok(section)
            }
        }
    };
}

pub(crate) use section;
