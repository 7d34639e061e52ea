import "./Tabs.css";

export interface TabLink {
  label: string;
  href: string;
  current: boolean;
}

/** Links between a page's views, for the top bar. */
export function Tabs({ label, links }: { label: string; links: TabLink[] }) {
  return (
    <nav class="tabs" aria-label={label}>
      {links.map((link) => (
        <a key={link.label} href={link.href} aria-current={link.current ? "page" : undefined}>
          {link.label}
        </a>
      ))}
    </nav>
  );
}
