import { AxeBuilder } from "@axe-core/playwright";
import { expect, test, type Page } from "@playwright/test";

const DESKTOP = { width: 1280, height: 800 };
const LOOKS = [
  { name: "light", colorScheme: "light", size: DESKTOP },
  { name: "dark", colorScheme: "dark", size: DESKTOP },
  { name: "phone", colorScheme: "light", size: { width: 360, height: 740 } },
] as const;

function overflowing(): string[] {
  const boxes = [document.documentElement, ...document.querySelectorAll("dialog, .card")];
  return boxes
    .filter((box) => box.scrollWidth > box.clientWidth)
    .map((box) => box.ariaLabel ?? box.tagName);
}

/** Checks what is on the page in both themes and on a phone, and leaves a screenshot of each in target/console. */
export async function checkLooks(page: Page, name: string) {
  await expect(page.getByText(/^Loading /)).toHaveCount(0);
  const fullPage = (await page.getByRole("dialog").count()) === 0;
  for (const look of LOOKS) {
    await page.emulateMedia({ colorScheme: look.colorScheme });
    await page.setViewportSize(look.size);
    await expect.poll(() => page.evaluate(overflowing), `${name}, ${look.name}`).toEqual([]);
    await page.screenshot({
      path: `${test.info().project.outputDir}/${name}-${look.name}.png`,
      fullPage,
    });
    // The page has no frames, so axe needs no second page to gather its results.
    const axe = new AxeBuilder({ page })
      .setLegacyMode()
      .options({ preload: false, resultTypes: ["violations"] });
    // Only the colours differ in the dark theme.
    if (look.name === "dark") axe.withRules(["color-contrast", "link-in-text-block"]);
    const { violations } = await axe.analyze();
    const faults = violations.map(
      ({ id, nodes }) => `${id}: ${nodes.map((node) => node.html).join(" ")}`,
    );
    expect.soft(faults, `${name}, ${look.name}`).toEqual([]);
  }
  await page.setViewportSize(DESKTOP);
}
