//! `fmha info`.

use anyhow::Result;
use fmha::{Arch, Device, Error, limits};

use crate::say;

pub fn info(list_kernels: bool) -> Result<()> {
    say(format_args!("fmha {}", env!("CARGO_PKG_VERSION")));
    for ordinal in 0.. {
        let name = format!("cuda:{ordinal}");
        match Device::open(&name) {
            Ok(device) => {
                let (major, minor) = device.compute_capability();
                say(format_args!("{name}: {device}, compute capability {major}.{minor}"));
            }
            Err(error @ Error::UnsupportedDevice(_)) => say(format_args!("{name}: {error}")),
            Err(Error::NoDevice(_)) if ordinal > 0 => break,
            Err(error) => {
                say(format_args!("{name}: {error}"));
                break;
            }
        }
    }
    say("with no GPU: sim80, sim90 and sim100 simulate the kernels; reference computes in f64");
    for &arch in Arch::ALL {
        let names = arch.kernel_names()?;
        say(format_args!("{arch}: {} kernels{}", names.len(), caveat(arch)));
        names.iter().filter(|_| list_kernels).for_each(|name| say(format_args!("  {name}")));
    }
    say(format_args!(
        "limits: {} keys a sequence, {} query rows a call, {} heads, {} gathered keys a query",
        limits::KEYS,
        limits::ROWS,
        limits::HEADS,
        limits::GATHERED_KEYS
    ));
    Ok(())
}

/// Says which device the name `asked` opened.
pub fn device_line(asked: &str, device: &Device) -> String {
    match (device.is_simulated(), asked) {
        (true, "auto") => format!("device: {device}, since there is no GPU"),
        (true, _) => format!("device: {device}"),
        (false, _) => format!("device: {} {device}{}", asked.replace("auto", "cuda:0"), caveat(device.arch())),
    }
}

fn caveat(arch: Arch) -> &'static str {
    if arch == Arch::Sm100 { " (tested on the simulator, and never on Blackwell)" } else { "" }
}
