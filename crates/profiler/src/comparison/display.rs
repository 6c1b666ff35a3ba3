//! A comparison as text, and as a plot of reward against the number of candidates.

use std::fmt;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::{Comparison, Difference, Estimate, Point, Summary, Verdict};
use crate::Error;

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let margin = self.margin().map(|margin| format!(" ± {margin:.3}")).unwrap_or_default();
        f.pad(&format!("{:+.3}{margin}", self.mean))
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { reward, verdict, conversations_needed } = self;
        match verdict {
            Verdict::Better => write!(f, "{reward}, so it is better"),
            Verdict::Worse => write!(f, "{reward}, so it is worse"),
            Verdict::Same => write!(f, "the same in every conversation"),
            Verdict::Undecided => {
                let needed = conversations_needed.unwrap_or_default();
                write!(f, "{reward}. These are too few conversations to decide: that would take about {needed}")
            }
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}. Intervals are of 95%.", self.heading())?;
        for Summary { name, seconds_per_request, cost_per_thousand, against_first, curve, .. } in &self.arms {
            write!(f, "\n\n{name}: {seconds_per_request:.3} s a request")?;
            cost_per_thousand.iter().try_for_each(|cost| write!(f, ", at {cost:.4} a thousand"))?;
            write!(f, "\n  best of  winner's reward    over best of 1  characters  cut off  tokens generated")?;
            for point in curve.iter().filter(|point| point.best_of.is_power_of_two() || point.best_of == curve.len()) {
                let Point { best_of, reward, gain, characters, cut_share, generated_tokens } = point;
                let cut = 100.0 * cut_share;
                write!(
                    f,
                    "\n  {best_of:7}  {reward:>15}  {gain:>16}  {characters:10.0}  {cut:6.1}%  {generated_tokens:16.0}"
                )?;
            }
            against_first.iter().try_for_each(|it| write!(f, "\n  against {}: {it}", self.arms[0].name))?;
        }
        Ok(())
    }
}

impl Comparison {
    fn heading(&self) -> String {
        format!("{} conversations, judged by {}", self.conversations, self.reward_model)
    }

    /// As SVG.
    pub fn plot(&self) -> Result<String, Error> {
        let mut svg = String::new();
        let drawn = self.draw(&SVGBackend::with_string(&mut svg, (720, 440)).into_drawing_area());
        drawn.map(|()| svg).map_err(|error| Error::Plot(error.to_string()))
    }

    fn draw(&self, page: &DrawingArea<SVGBackend, Shift>) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
        let bounds = |Estimate { mean, low, high }| [low.unwrap_or(mean), high.unwrap_or(mean)];
        let all = || self.arms.iter().flat_map(|arm| &arm.curve).flat_map(|point| bounds(point.reward));
        let [lowest, highest] = [all().fold(f64::MAX, f64::min), all().fold(f64::MIN, f64::max)];
        let padding = 0.05 * (highest - lowest) + 1e-3;
        let most = self.arms.iter().map(|arm| arm.curve.len()).fold(1, usize::max);
        page.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(page)
            .caption(self.heading(), ("sans-serif", 16))
            .margin(16)
            .x_label_area_size(40)
            .y_label_area_size(64)
            .build_cartesian_2d(0..most + 1, lowest - padding..highest + padding)?;
        let mut mesh = chart.configure_mesh();
        mesh.light_line_style(TRANSPARENT).label_style(("sans-serif", 15));
        mesh.x_desc("best of").y_desc("the winner's reward").draw()?;
        for (index, Summary { name, curve, .. }) in self.arms.iter().enumerate() {
            let colour = Palette99::pick(index).to_rgba();
            let bar = |&Point { best_of, reward, .. }: &Point| {
                let [low, high] = bounds(reward);
                ErrorBar::new_vertical(best_of, low, reward.mean, high, colour.filled(), 6)
            };
            chart.draw_series(curve.iter().map(bar))?;
            let means = curve.iter().map(|point| (point.best_of, point.reward.mean));
            let line = chart.draw_series(LineSeries::new(means, colour.stroke_width(2)))?;
            line.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::LowerRight)
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?;
        page.present()
    }
}
