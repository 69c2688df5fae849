from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column


class Base(MappedAsDataclass, DeclarativeBase): ...


class Ledger(Base):
    __tablename__ = "ledger"
    id: Mapped[int] = mapped_column(primary_key=True)
    receipt: Mapped[str] = ""


Base.metadata.create_all(engine)
order, gateway = Ledger(1), SimpleNamespace(charge=str)
