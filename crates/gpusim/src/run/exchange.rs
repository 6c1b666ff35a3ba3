//! Shuffles.

use super::warp::{Outcome, Warp};
use crate::Code;
use crate::ptx::{Shuffle, ShuffleMode, WARP, lanes};

pub(super) fn shuffle(warp: &mut Warp, shuffle: &Shuffle, mask: u32) -> Outcome {
    let (mut values, mut in_range) = ([0; WARP], [0; WARP]);
    for lane in lanes(mask) {
        let (own, selector) = (lane as i32, warp.rows[shuffle.selector][lane] as i32 & 31);
        let limits = warp.rows[shuffle.limits][lane] as i32;
        let segment = limits >> 8 & 31;
        let bound = own & segment | limits & 31 & !segment;
        let wanted = match shuffle.mode {
            ShuffleMode::Up => own - selector,
            ShuffleMode::Down => own + selector,
            ShuffleMode::Butterfly => own ^ selector,
            ShuffleMode::Index => own & segment | selector & !segment,
        };
        let exists = if matches!(shuffle.mode, ShuffleMode::Up) { wanted >= bound } else { wanted <= bound };
        let source = if exists { wanted as usize } else { lane };
        if mask >> source & 1 == 0 {
            return Err((
                lane,
                Code::LaunchFailed.because(format!("shuffles from lane {source}, which takes no part")),
            ));
        }
        (values[lane], in_range[lane]) = (warp.rows[shuffle.value][source], exists.into());
    }
    warp.set(shuffle.out, mask, &values);
    if let Some(predicate) = shuffle.in_range {
        warp.set(predicate, mask, &in_range);
    }
    Ok(())
}
