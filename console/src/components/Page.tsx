import type { ComponentChildren } from "preact";
import { useLayoutEffect } from "preact/hooks";

interface PageProps {
  title: string;
  subtitle?: ComponentChildren;
  actions?: ComponentChildren;
  isNarrow?: boolean;
  children: ComponentChildren;
}

export function focusHeading() {
  document.querySelector("h1")?.focus();
}

export function Page({ title, subtitle, actions, isNarrow, children }: PageProps) {
  // A screen reader learns of a new page by the move of the focus.
  useLayoutEffect(() => {
    document.title = `${title} · vgpuctl`;
    focusHeading();
    scrollTo(0, 0);
  }, [title]);
  return (
    <div class={isNarrow ? "page narrow" : "page"}>
      <div class="page-head">
        <div>
          <h1 tabIndex={-1}>{title}</h1>
          {subtitle && <p class="muted">{subtitle}</p>}
        </div>
        {actions && <div class="actions">{actions}</div>}
      </div>
      {children}
    </div>
  );
}
