import { isLoopback, signOut, storedToken } from "./api/token";
import type { Caller } from "./api/types";
import { focusHeading } from "./components/Page";
import { ThemeSwitch } from "./components/ThemeSwitch";

const PAGES = [
  { name: "fleet", title: "Fleet", isForReaders: true },
  { name: "queue", title: "Queue", isForReaders: false },
  { name: "usage", title: "Usage", isForReaders: false },
];

function roleOf(caller: Caller): string {
  if (caller.administrator) return "administrator";
  return caller.reader ? "reader" : "user";
}

export function Header({ caller, page }: { caller?: Caller; page: string }) {
  return (
    <header class="top">
      <button class="skip" onClick={focusHeading}>
        Skip to the page
      </button>
      <span class="brand">
        <svg viewBox="0 0 24 24" aria-hidden="true">
          <rect width="24" height="24" rx="6" />
          <path d="M5 7h6v10H5zM12.5 7H15v10h-2.5zM16.5 7H19v10h-2.5z" />
        </svg>
        vgpuctl
      </span>
      {caller && (
        <nav aria-label="Pages">
          {PAGES.filter((entry) => caller.reader || !entry.isForReaders).map((entry) => (
            <a
              key={entry.name}
              href={`#/${entry.name}`}
              aria-current={entry.name === page ? "page" : undefined}
            >
              {entry.title}
            </a>
          ))}
        </nav>
      )}
      {caller && (
        <span class="caller">
          <strong>{caller.name}</strong> {roleOf(caller)}
        </span>
      )}
      <div class="top-actions">
        <ThemeSwitch />
        {caller && !isLoopback && storedToken() && (
          <button class="small" onClick={signOut}>
            Sign out
          </button>
        )}
      </div>
    </header>
  );
}
